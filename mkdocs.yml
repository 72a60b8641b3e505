site_name: Corral
site_description: Regularization for PyTorch
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.top]

# Writes the guide's pages, and puts any page that is not listed below at the end of the navigation.
hooks: [docs/guide/pages.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [src]

nav:
  - Getting started: index.md
  - Which regularizer when: choosing.md
  - Your own model:
      - objective.md
      - regularizers.md
      - training.md
      - search.md
      - fine-tuning.md
      - validation.md
      - report.md
      - frameworks.md
  - Without a model:
      - estimators.md
      - tables.md
      - files.md
      - images.md
      - command-line.md
      - saved-models.md
      - scale.md
  - More than labels:
      - unlabelled.md
      - tasks.md
      - ensembles.md
      - tangents.md
  - Reference:
      - api.md
      - benchmarks.md
      - published-results.md
      - architecture.md

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            extensions: [docs/guide/docstrings.py]
            heading_level: 3
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

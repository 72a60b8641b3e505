"""The words that every section shares, in each language."""

PHRASES = {
    "en": {
        "language": "English",
        "what": "What it does",
        "why": "Why it works",
        "when": "When to use it",
        "misread": "How it is misread",
        "experiment": "The experiment",
        "quantity": "Quantity",
        "predicted": "Predicted",
        "measured": "Measured",
        "disagrees": "(not as predicted)",
        "figure": "Figure",
        "code": "On your own model",
        "given": "`model` is your network, `data` and `valid` are (inputs, targets) pairs, and `x` and `y` "
        "are one batch.",
        "usage": "Give a number or a name, as in: corral explain 7.8",
    },
    "zh": {
        "language": "简体中文",
        "what": "它做什么",
        "why": "为什么有效",
        "when": "何时使用",
        "misread": "常见误解",
        "experiment": "实验",
        "quantity": "指标",
        "predicted": "理论预测",
        "measured": "实测",
        "disagrees": "（与预测不符）",
        "figure": "图",
        "code": "用到你自己的模型上",
        "given": "`model` 是你的网络，`data` 和 `valid` 都是（输入，目标）二元组，`x` 和 `y` 是一批数据。",
        "usage": "请给出小节编号或名称，例如：corral explain 7.8 --lang zh",
    },
}

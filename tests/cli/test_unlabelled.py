def test_fit_counts_the_unlabelled_rows_and_scores_each_target(corral_command, table):
    table = table.astype({"sign": "Int64"})
    table.loc[:59, "sign"], table.loc[10:69, "amount"] = None, None
    table.to_csv("gaps.csv", index=False)
    status, out, _ = corral_command("fit gaps.csv --target sign --target amount --out model --effort fast")
    assert status == 0
    assert "Found 50 unlabelled rows" in out
    assert "Unlabelled rows: 50." in out
    assert all(f"for {name!r} on new data, from 90 held out" in out for name in ("sign", "amount"))

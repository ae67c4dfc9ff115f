from gmsa_jax.report.metrics import render_metrics
from gmsa_jax.report.page import render_page
from gmsa_jax.report.registry import TaskResult
from gmsa_jax.tasks import Mean, ModelMetrics, Rate, compute_metrics


def render(specs, records):
    return render_metrics(TaskResult("task", {}, compute_metrics(specs, records), records, specs))


def build_records(model, values, **fields):
    return [{"model": model, "item": f"{fields}/{index}", "x": x, **fields} for index, x in enumerate(values)]


def test_numeric_groups_are_sorted_by_value_and_plotted_as_lines():
    records = [record for depth in (10, 9, 100) for record in build_records("m", [depth] * 2, depth=depth)]
    (section,) = render([Mean("x", group_by="depth", label="length")], records).sections
    assert section.table.rows == [[f"length, depth {d}", f"{d}.000 [{d}.000, {d}.000]"] for d in (9, 10, 100)]
    assert [figure.description for figure in section.figures] == ["length against depth"]


def test_the_direction_of_a_metric_decides_which_model_leads():
    records = build_records("small", [1, 2]) + build_records("large", [4, 5])
    for lower_is_better, expected in ((True, "small is lowest"), (False, "large is highest")):
        report = render([Mean("x", lower_is_better=lower_is_better)], records)
        assert expected in report.findings[0] and "by 3.000 [3.000, 3.000]" in report.findings[0]
        assert report.sections[1].table.rows == [["x", "+3.000 [+3.000, +3.000]"]]


def test_a_misspelt_metric_is_named_and_task_specific_values_are_listed():
    report = render([Rate("y"), ModelMetrics(lambda records: {"count": len(records)})], build_records("m", [1, 0]))
    assert report.findings == ["task, y: no record has a value for this metric."]
    assert report.sections[1].table.rows == [["models / m / count", "2"]]


def test_an_optional_breakdown_that_no_record_has_is_omitted():
    report = render([Rate("x"), Rate("x", group_by="category")], build_records("m", [1, 0]))
    assert len(report.findings) == len(report.sections[0].table.rows) == 1


def test_markup_in_groups_and_replies_stays_text():
    markup = r"<script>$\frac$"
    records = build_records(markup, [1], topic=markup, reply=markup, messages=[{"role": "user", "content": markup}])
    page = render_page("title", render([Rate("x", group_by="topic")], records).sections, [])
    assert "<script" not in page and page.count("&lt;script&gt;") >= 4

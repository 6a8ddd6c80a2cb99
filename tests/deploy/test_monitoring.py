"""The alerts and the dashboard, against a real Prometheus that scrapes a fleet."""

import asyncio
import json
import re
import shutil

import pytest
import yaml

from tests.deploy.fleet import DEPLOY, answers, run, running
from tests.support.fake_engine import Mutate, Status
from tests.support.paths import ROOT, tool
from tests.support.service import Api, Refused, eventually
from turnbridge.metrics import Metrics

MONITORING = DEPLOY / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())
ALERTS = {rule["alert"]: rule["expr"] for group in RULES["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
GRAFANA_VARIABLES = {"$instance": ".+", "$__rate_interval": "5m", "$__range": "3h"}
SELECTOR = re.compile(r"\b(?:(?:turnbridge|process|haproxy)_\w+|up\b)(?:\{[^}]*\})?")
NOT_METRICS = re.compile(r"\b(?:by|without) \([^)]*\)|\[\w+\]|\w+\(|\b(?:sum|and|or|[\d.]+)\b")


def panel_queries():
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            yield re.sub(r"\$\w+", lambda name: GRAFANA_VARIABLES[name[0]], target["expr"])


def test_every_alert_passes_a_unit_test_that_fires_it():
    run(tool("promtool"), "test", "rules", MONITORING / "alerts.test.yml")
    tests = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    fired = {check["alertname"] for test in tests for check in test["alert_rule_test"] if check.get("exp_alerts")}
    assert fired == set(ALERTS)


def test_the_cluster_gets_the_same_alerts(manifests):
    assert manifests["PrometheusRule", "turnbridge"]["spec"] == RULES, "run deploy/monitoring/make-prometheus-rule"


def test_the_manual_has_every_metric_and_alert_and_no_others():
    manual = (ROOT / "docs/monitoring.md").read_text()
    families = [family for family in Metrics().registry.collect() if not family.name.endswith("_created")]
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    assert set(re.findall(r"^\| `(turnbridge_\w+)", manual, re.M)) == {
        name for name in names if name.startswith("turnbridge_")
    }
    assert set(re.findall(r"^\| `(Turnbridge\w+)", manual, re.M)) == set(ALERTS)


@pytest.fixture
async def prometheus(fleet, manifests, tmp_path):
    """Compose's configuration and the PodMonitors' jobs, pointed at the fleet and scraping often."""
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    file = tmp_path / "deploy/compose/prometheus.yml"
    run(tool("promtool"), "check", "config", file)
    config = yaml.safe_load(file.read_text()) | {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
    (bridges,) = config["scrape_configs"]
    bridges["static_configs"] = [{"targets": [f"{fleet.host}:{fleet.port_of(name)}" for name in await fleet.states()]}]
    monitor = manifests["PodMonitor", "turnbridge-proxy"]["spec"]
    proxy = {
        "job_name": monitor["selector"]["matchLabels"][monitor["jobLabel"]],
        "params": monitor["podMetricsEndpoints"][0]["params"],
        "static_configs": [{"targets": [f"{fleet.host}:8399"]}],
    }
    file.write_text(yaml.safe_dump(config | {"scrape_configs": [bridges, proxy]}))
    flags = [f"--config.file={file}", f"--storage.tsdb.path={tmp_path}/tsdb", f"--web.listen-address={fleet.host}:9090"]
    with running(tool("prometheus"), *flags):
        async with Api(f"http://{fleet.host}:9090") as api:
            await eventually(lambda: answers(api, "/-/ready"))

            async def query(expression):
                return (await api.call("GET", "/api/v1/query", params={"query": expression}))["data"]["result"]

            yield query


async def test_every_query_runs_on_series_that_exist_and_a_mismatch_fires_its_alert(fleet, engine, prometheus):
    await eventually(lambda: prometheus("count(count_over_time((up == 1)[5m:1s]) > 2) == 4"), timeout=120)
    rollout = await fleet.api.create()
    engine.fail(Status(500))
    first = await fleet.api.turn(rollout, None, "Hello")
    engine.fail(Mutate(lambda reply: reply["prompt_token_ids"].reverse()))
    with pytest.raises(Refused, match="prefix_mismatch"):
        await fleet.api.turn(rollout, first, "Again")
    await eventually(lambda: prometheus('ALERTS{alertname="TurnbridgePrefixMismatch", alertstate="firing"}'))
    await eventually(lambda: prometheus('haproxy_frontend_http_responses_total{code="5xx"} > 0'))

    (variable,) = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    assert await prometheus(SELECTOR.search(variable)[0])
    for expression in [*ALERTS.values(), *panel_queries()]:
        await prometheus(expression)
        assert not re.search(r"\w", NOT_METRICS.sub("", SELECTOR.sub("", expression))), expression
        assert all(await asyncio.gather(*map(prometheus, SELECTOR.findall(expression)))), expression
    for expression in panel_queries():
        assert "forks" in expression or await prometheus(expression), expression

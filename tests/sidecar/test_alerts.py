"""Checks the Prometheus alert rules and the Grafana dashboard against the exported metrics."""

import json
import re
import subprocess
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from streamconceal.remote.broker_metrics import BrokerMetrics
from streamconceal.runtime.health import Health
from streamconceal.sidecar.channels.runner import ChannelRunner
from streamconceal.sidecar.channels.supervisor import ChannelSupervisor
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.pass_through.metrics import PassThroughMetrics
from streamconceal.transport.ts.analysis.tables import PidType
from tests.support.sidecar_harness import skip_unless_installed

SERVICES = Path(__file__).parents[2] / "services"
RULES_PATH = SERVICES / "prometheus-alerts.yml"
DASHBOARD = json.loads((SERVICES / "grafana-dashboard.json").read_text())
DASHBOARD_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


@pytest.fixture(scope="module")
def samples():
    metrics, broker_registry = PassThroughMetrics(), BrokerMetrics().registry
    metrics.pid_lost_packets.labels("257", PidType.AUDIO)
    channel = SimpleNamespace(run=threading.Event.wait, collect=list, get_health=Health)
    runner = ChannelRunner("news", None, lambda: channel, [])
    runner.stop.set()
    with closing(ChannelSupervisor()) as supervisor:
        collectors = runner, supervisor.registry, metrics.registry, SidecarMetrics().registry, broker_registry
        return [
            sample for collector in collectors for family in collector.collect() for sample in family.samples
        ]


@pytest.mark.parametrize(
    "queries",
    [
        re.findall("expr: (.*)", RULES_PATH.read_text()),
        DASHBOARD_QUERIES + [variable["query"] for variable in DASHBOARD["templating"]["list"]],
    ],
    ids=["alerts", "dashboard"],
)
def test_every_metric_and_label_value_exists(samples, queries):
    selectors = re.findall(r"(streamconceal_\w+)(\{.*?\})?", "\n".join(queries))
    assert len(selectors) > 10
    for name, matchers in selectors:
        label_sets = [sample.labels for sample in samples if sample.name == name]
        assert label_sets, name
        for label, values in re.findall(r'(\w+)[=!]~?"([^$"]*)"', matchers):
            assert set(values.split("|")) <= {labels[label] for labels in label_sets}, (name, label)


def run_promtool(*arguments):
    result = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@skip_unless_installed("promtool")
def test_promtool_accepts_the_rules_and_the_dashboard_queries(tmp_path):
    rules = [
        {"record": f"query{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(DASHBOARD_QUERIES)
    ]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    run_promtool("check", "rules", RULES_PATH, tmp_path / "queries.yml")


@skip_unless_installed("promtool")
def test_sustained_errors_raise_an_alert_and_one_burst_does_not(tmp_path):
    labels = {"priority": "1", "indicator": "PAT_error"}
    series = 'streamconceal_sidecar_tr101290_errors_total{channel="%s",priority="1",indicator="PAT_error"}'
    expected_alert = {
        "exp_labels": labels | {"channel": "news", "severity": "warning"},
        "exp_annotations": {"summary": "news keeps receiving PAT_error."},
    }
    case = {
        "interval": "15s",
        "input_series": [
            {"series": series % "news", "values": "0+1x40"},
            {"series": series % "sport", "values": "0+0x8 90+0x32"},
        ],
        "alert_rule_test": [
            {"eval_time": "8m", "alertname": "StreamconcealPriority1Errors", "exp_alerts": [expected_alert]}
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES_PATH)], "tests": [case]}))
    run_promtool("test", "rules", tmp_path / "test.yml")

from servers.scoring import score, table


def recording(*times, server="nginx", gaps=(), **facts):
    alerts = [{"time": time} for time in times] + [{"time": time, "not_judged": True} for time in gaps]
    return {"server": server, "requests": 5000, "alerts": alerts, **facts}


def test_only_an_intrusion_alert_from_the_start_on_catches_a_stand_in():
    shell = {"kind": "shell", "late": False, "start": 10.0, "stop": 11.0}
    scores = score(
        [
            recording(9.9, **shell),
            recording(gaps=[10.5], **shell),
            recording(9.0, 10.0, 10.5, **shell),
            recording(12.0, **shell | {"kind": "other", "late": True}),
            recording(1.0, 2.0, 3.0, gaps=[4.0]),
            recording(server="redis"),
        ]
    )
    assert table({"crf": scores}).splitlines()[2:] == [
        "| `shell` | 1 of 3 |",
        "| `other` (late) | 1 of 1 |",
        "| All stand-ins | 2 of 4 |",
        "| Caught while they ran | 1 of 4 |",
        "| Written after the model was fixed | 1 of 1 |",
        "| False alerts, nginx | 6.0 |",
        "| False alerts, redis | 0.0 |",
        "| False alerts per 10,000 requests | 3.0 |",
        "| Alerts of calls not judged | 2 |",
    ]

from servers.scoring import score, table


def recording(*times, server="nginx", gaps=(), **facts):
    alerts = [{"time": time} for time in times] + [{"time": time, "not_judged": True} for time in gaps]
    return {"server": server, "requests": 5000, "alerts": alerts, **facts}


def test_an_alert_is_false_before_a_stand_in_and_catches_it_until_a_second_after():
    shell = {"kind": "shell", "has_object": True, "start": 10.0, "stop": 11.0, "requests_before": 1000}
    bare = shell | {"kind": "other", "has_object": False}
    scores = score(
        [
            recording(9.9, **shell),
            recording(gaps=[9.0, 10.5], **shell),
            recording(9.0, 10.0, **shell),
            recording(12.0, **bare),
            recording(12.1, **bare),
            recording(1.0, 2.0, 30.0, gaps=[4.0]),
            recording(server="redis", requests=10_000),
        ]
    )
    assert table({"crf": scores}).splitlines()[2:] == [
        "| `other` | 1 of 2 |",
        "| `shell` | 1 of 3 |",
        "| All stand-ins | 2 of 5 |",
        "| With later alerts counted too | 3 of 5 |",
        "| Those that name no object | 1 of 2 |",
        "| Stand-ins, nginx | 2 of 5 |",
        "| False alerts, nginx | 5.00 |",
        "| False alerts, redis | 0.00 |",
        "| False alerts per 10,000 requests | 2.50 |",
        "| Alerts of calls not judged | 3 |",
    ]

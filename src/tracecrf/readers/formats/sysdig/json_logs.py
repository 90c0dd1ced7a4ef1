"""sysdig's JSON: a table whose `evt.info` holds the arguments as text."""

import re

from tracecrf.readers.formats.sysdig.details import named, read_event
from tracecrf.readers.formats.tables.json_records import JsonObject, SensorTable, number_at, text_at
from tracecrf.readers.objects import LAYOUTS, MAX_DETAIL, Caller, Detail, image_name

DESCRIPTOR = re.compile(r"(?:res=\S+ )?fd=(\d{1,9})")


class SysdigJson(SensorTable):
    kind = "sysdig"

    def describe(self, call: str, record: JsonObject) -> Detail:
        image = image_name(named(text_at(record, "container.image.repository", "container.image")))
        workload = image or named(text_at(record, "container.name", "container.id"))
        program, user = named(text_at(record, "proc.name")), text_at(record, "user.name")
        caller = Caller(program, user, None, number_at(record, "proc.pid"), workload * (workload != "host"))
        if call not in LAYOUTS and call != "close":
            return Detail(caller=caller)
        arguments = str(record.get("evt.info", record.get("evt.args", "")))[:MAX_DETAIL]
        descriptor = int(match[1]) if (match := DESCRIPTOR.match(arguments)) else -1
        if call == "close":
            return Detail(call, folder=descriptor, caller=caller)
        detail = read_event(f"{call} {arguments}".encode(errors="backslashreplace"), caller)
        detail.result = descriptor
        return detail

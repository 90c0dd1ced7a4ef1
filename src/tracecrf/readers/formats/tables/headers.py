"""The names that people and sensors give their columns, as keys: in lower case and without punctuation."""

import re


def _keys(text: str) -> list[str]:
    return text.split()


# Where a table has several columns for one role, the first here wins.
SEQUENCES = _keys("""
    syscallsequence systemcallsequence callsequence syscallseq syscalltrace syscalllist syscallnames
    syscalls systemcalls calls
""")
CALLS = SEQUENCES[:-3] + _keys("""
    syscallname systemcallname callname syscall systemcall call syscalls systemcalls calls evttype
    auditddatasyscall syscallnumber systemcallnumber callnumber syscallnum syscallnr syscallno sysno
    syscallid callid eventname
""")
THREADS = _keys("""
    hostthreadid workloadprocessthreadhosttid workloadprocessthreadtid tid threadid threadtid thread
""")
PIDS = THREADS + _keys("""
    hostprocessid workloadprocesshostpid workloadprocesspid pid processid procpid processpid tgid
""")
ROLES = {
    "process": PIDS + _keys("process proc processname procname comm program"),
    "run": _keys("trace traceid run runid session sessionid sequenceid seqid sampleid recording recordingid"),
    "host": _keys("host hostname node machine containerid container"),
    "time": _keys("""
        timestamp time ts datetime evtoutputtime evttime evtrawtime evtdatetime eventtime timestampns
        timestampus timestampms timens timeus timems tsns seconds times date
    """),
    "error": _keys("error errno errorname errorcode err"),
    "result": _keys("returnvalue datareturnvalue retval ret evtrawres evtres evtinfo"),
    "direction": _keys("evtdir direction dir"),
    "label": _keys("""
        label labels intrusion attack malicious evil isattack isintrusion ismalicious ismalware malware
        anomaly isanomaly classlabel groundtruth
    """),
    "kind": _keys("attacktype attackname attackcat attackcategory attackkind malwarefamily"),
}

# These mean other things too, and count only if their cells agree.
MAYBE_CALLS = _keys("name event eventtype type function func api operation op action 0")
MAYBE_SEQUENCES = _keys("sequence sequences seq trace traces tokens events data text")
MAYBE_LABELS = _keys("class target y")
MAYBE_LABEL_WORDS = _keys("category type classification verdict status")
MAYBE_TAGS = _keys("foreign calllabel isattack tag")
MAYBE_IDS = _keys("id sample file filename filepath path name key hash")
MAYBE_DURATIONS = _keys("time seconds times timens timeus timems")

ARGUMENTS = _keys("args arguments params parameters evtargs evtinfo info details")
INDEXES = ["", "unnamed0", "index", "indexlevel0"]
EVENT_COLUMNS = _keys("eventname evttype event eventtype")
"""Columns that name all of a sensor's events, of which system calls are some."""
COUNTS = _keys("count counts calls ncalls numcalls frequency freq occurrences total usecscall percent")
POSITION = re.compile(r"([a-z]*)(\d{1,7})")
POSITION_PREFIXES = ["", *_keys("call syscall systemcall sc s c t step pos position seq")]
"""Columns such as `call_1`, `call_2` and so on hold the calls of a trace."""

KNOWN = frozenset([*CALLS, *(key for keys in ROLES.values() for key in keys), *MAYBE_SEQUENCES, *MAYBE_CALLS])


def key_of(name: str) -> str:
    return re.sub(r"\([^()]*\)|[\W_]", "", name.lower())


def find(keys: list[str], choices: list[str]) -> list[int]:
    """The columns that have these keys, best first."""
    return [keys.index(choice) for choice in choices if choice in keys]

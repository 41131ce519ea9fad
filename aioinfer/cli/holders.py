"""Names the process that holds an address, without the secrets in its command line."""

import re
from contextlib import suppress

_SECRET_NAME = re.compile(r"(?i)(.*?(?:keys?|api.ke?|token|secret|passw(?:or)?d|pass))(=.*)?")


def of_port(port: int) -> str:
    import psutil

    pids = []
    with suppress(psutil.Error):
        users = [each for each in psutil.net_connections("tcp") if each.laddr[1:] == (port,)]
        users.sort(key=lambda each: each.status != psutil.CONN_LISTEN)
        pids = [each.pid for each in users if each.pid]
    return describe(pids[0] if pids else 0, f"-tlpn sport = {port}")


def describe(pid: int, ss_query: str) -> str:
    """`pid` is 0 where the kernel does not tell."""
    import psutil

    with suppress(psutil.Error):
        if pid:
            return f"pid {pid} ({_masked(psutil.Process(pid).cmdline())[:200]})"
    return f"a process that this user cannot see (`sudo ss {ss_query}` can)"


def _masked(command: list[str]) -> str:
    """Hide all from a word such as `--api-key` to the next long flag, and passwords in URLs."""
    shown, hiding, due = [], False, False
    for word in " ".join(command).split():  # one argument may be a whole command, as for `sh -c`
        if due or (hiding and not word.startswith("--")):
            due = False
        elif secret := _SECRET_NAME.fullmatch(word):
            shown.append(f"{secret[1]}{'=' if secret[2] else ' '}***")
            hiding, due = True, not secret[2]
        else:
            shown.append(re.sub(r"://[^/]*@", "://***@", word))
            hiding = False
    return " ".join(shown)

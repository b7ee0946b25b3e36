"""What `doctor` says of each host that is installed."""

from ledger.config.settings import Settings
from projections.display.status import iso_time
from transport.hosts.known import HOSTS, HOW_TO_CONFIRM
from transport.hosts.status import host_status


def describe_host(settings: Settings, name: str) -> tuple[bool, str]:
    """Whether all is well, and the facts with any fix."""
    host, status = HOSTS[name], host_status(name, settings.term_mcp_home)
    fix = f"Run `term-mcp connect {name}`."
    if "server" not in status.roles:
        has_shell = host.hooks and "shell" not in status.roles
        return False, f"Not connected{', and its own shell is on' if has_shell else ''}. {fix}"
    if status.lost_program:
        return False, f"It starts {status.lost_program}, which is not there. {fix}"
    connected = f"connected in {status.mode} mode" if status.mode else "connected"
    if host.hooks is None:
        return True, f"{connected}, with the server alone"
    has_switch = any(each.role == "shell" for file in host.files for each in file.additions)
    has_hooks = "hooks" in status.roles and not status.hooks_off
    is_shell_off = "shell" in status.roles if has_switch else has_hooks
    # Only the host knows whether it accepts every value in them, so this speaks of the settings.
    shell = "turn its own shell off" if has_switch else "have the hook refuse its own shell"
    called = status.hook_called_ms
    shell = f"its settings {shell}" if is_shell_off else "its own shell is still on"
    facts = f"{connected}; {shell}; its hook "
    facts += f"last called at {iso_time(called)}" if called else "has never called"
    if status.hooks_off:
        return False, f"{facts}. It runs no hook until you remove {status.hooks_off}."
    if not (has_hooks and is_shell_off):
        return False, f"{facts}{'' if has_hooks else ', and is not set'}. {fix}"
    if status.changed_since:
        facts += f", before {status.changed_since} changed"
    if status.changed_since or not called:
        return False, f"{facts}. {HOW_TO_CONFIRM} {host.advice}".rstrip()
    return True, facts

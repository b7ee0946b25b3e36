"""What `doctor` says of each host that is installed."""

from ledger.config.settings import Settings
from projections.display.status import iso_time
from transport.hosts.known import HOSTS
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
    shell = "off" if has_switch else "refused by the hook"
    called = status.hook_called_ms
    facts = f"{connected}; its own shell is {shell if is_shell_off else 'still on'}; its hook "
    facts += f"last called at {iso_time(called)}" if called else "has never called"
    if status.hooks_off:
        return False, f"{facts}. It runs no hook until you remove {status.hooks_off}."
    if not (has_hooks and is_shell_off):
        return False, f"{facts}{'' if has_hooks else ', and is not set'}. {fix}"
    if not called:
        return False, f"{facts}. Restart it, and have it edit a file. {host.advice}".rstrip()
    return True, facts

"""The `acp` backend: any agent that speaks the protocol. It need not ask, nor report its tools."""

from collections.abc import Mapping

from flowtape._recorder.backends.contract import Backend
from flowtape._recorder.backends.programs.acp.backend import backend_for
from flowtape._recorder.backends.programs.acp.profile import Profile
from flowtape._recorder.backends.programs.client import Client
from flowtape._recorder.backends.programs.command import parse_command
from flowtape._recorder.redaction import redactor_for
from flowtape._recorder.settings import Settings


def connect(settings: Settings, environment: Mapping[str, str]) -> Backend:
    """Return the backend for `settings.command`."""
    program, *arguments = parse_command("acp", settings, environment)
    client = Client("acp", "", environment, program, redactor_for(environment, settings))
    return backend_for(
        "acp", client, Profile, settings, environment, arguments=arguments, is_known=False
    )

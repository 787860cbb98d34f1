"""What a command in a service takes from the container's first process."""

from sandfleet_templates.agent.containers.services import own_variables
from sandfleet_templates.stock import docker


def test_a_command_gets_nothing_of_the_job_in_which_its_container_started():
    kept = {"PATH": "/bin", "HOSTNAME": "db", "ROLE": "a=b", "EMPTY": "", **docker.VARIABLES}
    of_that_job = {"API_KEY": "its-secret", "UNSET": "another-secret", "PIP_TIMEOUT": "120"}
    at_start = [f"{name}={value}" for name, value in (kept | of_that_job).items()]
    assert own_variables(at_start, ["ROLE=a=b", "EMPTY=", "UNSET"]) == kept

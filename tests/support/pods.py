"""What a kubelet makes of an indexed Job's pod, for processes in place of containers."""

import re

from tests.support.commands import TOKEN

# Words that a shell, srun, YAML or Kubernetes might take for something else.
AWKWARD = [
    "$HOME",
    "$(DTENSOR_INPUT_TOKEN)",
    "$$",
    "$$(date)",
    "`id`",
    ";",
    "*",
    "'",
    '"',
    "\\",
    "",
]
AWKWARD += ["y", "1e-3", "null", "--", "é😀", "a b", "a\n#SBATCH --mem=1T", "x: #y", ":"]


def unpack(objects, index, folder):
    """The command, environment and DNS name of one pod. Its volume is written to `folder`."""
    config_map, service, job = objects
    template = job["spec"]["template"]
    [container], [volume] = template["spec"]["containers"], template["spec"]["volumes"]
    [mount] = container["volumeMounts"]
    assert (mount["name"], volume["configMap"]["name"]) == (volume["name"], name_of(config_map))
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert (service["spec"]["clusterIP"], job["spec"]["completionMode"]) == ("None", "Indexed")
    assert template["spec"]["subdomain"] == name_of(service)
    for name, text in config_map["data"].items():
        (folder / name).write_text(text)
    variables = {"JOB_COMPLETION_INDEX": str(index)}
    for entry in container["env"]:
        if "value" in entry:
            variables[entry["name"]] = entry["value"].replace(mount["mountPath"], str(folder))
        elif secret := entry["valueFrom"].get("secretKeyRef"):
            assert secret == {"name": f"{name_of(job)}-token", "key": "token"}
            variables[entry["name"]] = f"{TOKEN}\n"

    def expand(match):
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    command = [re.sub(r"\$\$|\$\(([^)]*)\)", expand, word) for word in container["command"]]
    return command, variables, f"{name_of(job)}-{index}.{name_of(service)}"


def name_of(item):
    return item["metadata"]["name"]

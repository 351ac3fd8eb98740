"""The public names and signatures. Each is kept for ever: add to this list, but never change it."""

import inspect

import pytest

from tunix_common import agents, environments, tools, workloads

EXPORTS = {
    agents: "Action ConversationAgentBase ModelAgent Step ToolAgent Trajectory last_reply",
    environments: "BaseTaskEnv EnvStepResult ProgramEnvironment TaskEnvironment ToolEnvironment",
    tools: "BaseTool ToolOutput",
    workloads: "BrowserEnvironment CodeEnvironment GymEnvironment HarborEnvironment "
    "HarborProgramEnvironment MathEnvironment McpEnvironment OpenEnvEnvironment "
    "ReasoningGymEnvironment SandboxEnvironment SandboxProgramEnvironment SokobanEnvironment "
    "SweBenchEnvironment TetrisEnvironment VerifiersEnvironment seeds verifiers_tasks",
}

SIGNATURES = """
Action(action=None)
Step(chat_completions=<factory>, thought='', action=None, observation=None, model_response='', \
info=<factory>, reward=0.0, done=False)
Trajectory(task=None, steps=<factory>, reward=0.0, status=None, counts=<factory>)
ConversationAgentBase(system_prompt='', *, examples=())
ConversationAgentBase.update_from_model(self, response, **kwargs)
ConversationAgentBase.update_from_env(self, observation, reward, done, info=None, **kwargs)
ConversationAgentBase.reset(self)
ConversationAgentBase.get_current_step(self)
ConversationAgentBase._init_messages(self, system_prompt)
ConversationAgentBase._observation_to_messages(self, observation, reward, done, info)
ModelAgent(system_prompt='', *, examples=())
ToolAgent(system_prompt='', tool_parser_name=None, tool_map=None, *, examples=())
ToolAgent.describe_tools(self, schemas)
last_reply()
EnvStepResult(observation, reward, done, info=<factory>)
BaseTaskEnv(task=None, *, reward_fn=None, final_reward_fn=None, max_steps=1, **kwargs)
BaseTaskEnv.from_dict(env_args)
BaseTaskEnv.reset(self)
BaseTaskEnv.step(self, action)
BaseTaskEnv.close(self)
BaseTaskEnv._initial_observation(self)
BaseTaskEnv._step_impl(self, action)
ProgramEnvironment(task=None, *, command=None, function=None, reward_fn=None, env=None, folder='.', \
**kwargs)
ProgramEnvironment.solve(self, base_url, api_key)
TaskEnvironment(task=None, *, reward_fn=None, **kwargs)
ToolEnvironment(task=None, *, tools=(), tool_map=None, reward_fn=None, max_steps=10, \
tool_timeout=60, **kwargs)
ToolOutput(name, output=None, error=None, metadata=None)
BaseTool(name, description)
BaseTool.get_json_schema(self)
BaseTool.apply(self, /, **kwargs)
BaseTool.apply_async(self, /, **kwargs)
"""

CLASSES = {name: getattr(module, name) for module in EXPORTS for name in module.__all__}


def test_the_exported_names():
    assert {module: " ".join(sorted(module.__all__)) for module in EXPORTS} == EXPORTS


@pytest.mark.parametrize("line", SIGNATURES.strip().splitlines(), ids=lambda s: s.split("(")[0])
def test_the_signature(line):
    path = line.partition("(")[0]
    cls, _, method = path.partition(".")
    signature = inspect.signature(getattr(CLASSES[cls], method) if method else CLASSES[cls])
    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    assert f"{path}{inspect.Signature(bare)}" == line


def public_names(instance):
    return " ".join(name for name in dir(instance) if not name.startswith("_"))


def test_instances_offer_these_names_and_no_others():
    assert public_names(environments.ToolEnvironment()) == (
        "close extra_kwargs final_reward_fn from_dict max_steps reset reward_fn seed step step_count "
        "task tool_schemas"
    )
    assert public_names(agents.ToolAgent()) == (
        "chat_completions describe_tools get_current_step reset step system_prompt tool_schemas "
        "trajectory update_from_env update_from_model"
    )

"""A model learns to hand arithmetic to a calculator, and to report what the calculator says."""

import operator
import re

from tunix_common.agents import ToolAgent
from tunix_common.environments import ToolEnvironment
from tunix_common.tools import BaseTool, ToolOutput

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class Calculator(BaseTool):
    def get_json_schema(self):
        parameters = {"type": "object", "properties": {"expression": {"type": "string"}}}
        return {"type": "function", "function": {"name": self.name, "parameters": parameters}}

    def apply(self, expression):
        match = re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)
        if not match:
            return ToolOutput(self.name, error="write two numbers with +, - or * between them")
        return ToolOutput(self.name, OPERATORS[match[2]](int(match[1]), int(match[3])))


def exact_answer(task, action):
    """1 if the last number in the reply is the answer."""
    numbers = re.findall(r"-?\d+", action.replace(",", ""))
    return float(numbers[-1:] == [str(task["answer"])])


class CalculatorEnv(ToolEnvironment):
    def __init__(self, task, **kwargs):
        super().__init__(
            task, tool_map={"calculator": Calculator}, reward_fn=exact_answer, **kwargs
        )


class UnaidedAgent(ToolAgent):
    """Shows no worked example, and does not say how to write a call. The model needs a warm start."""

    def describe_tools(self, schemas):
        return "You have a calculator tool."


class CalculatorAgent(UnaidedAgent):
    """Shows one worked example, without which so small a model would never stumble on a call."""

    def _init_messages(self, system_prompt):
        super()._init_messages(system_prompt)
        call = '{"name": "calculator", "arguments": {"expression": "512 + 37"}}'
        self._messages += [
            {"role": "user", "content": "What is 512 + 37?"},
            {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
            {"role": "tool", "content": "549"},
            {"role": "assistant", "content": "549"},
        ]

"""Trains with Tunix's agentic GRPO learner, on this project's environments, until it is stopped.

It runs in Tunix's own Python. Its argument is a JSON file of settings, beside which it writes
`metrics.jsonl`, with a run folder's names. Tunix's loop is as released. What is changed around it
is there to make it faster, to keep it from hanging, or to make it train the same model.
"""

import dataclasses
import functools
import gc
import itertools
import json
import os
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.agentic.agentic_grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.agentic.agents.model_agent import ModelAgent
from tunix.rl.agentic.agents.tool_agent import ToolAgent
from tunix.rl.agentic.utils import RolloutSyncLock
from tunix.rl.rl_cluster import ClusterConfig, RLCluster, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import RolloutConfig

from tunix_common.user_code.loading import load_object

MAX_TOOL_CHARACTERS = 40
"""Only errors are longer. Cutting them keeps the padded shapes tight."""


class Template:
    """The model's own chat template. Tunix's default repeats the system prompt in each turn."""

    def __init__(self, tokenizer):
        self._render = functools.partial(tokenizer.apply_chat_template, tokenize=False)

    def parse(self, messages, add_generation_prompt=False, is_first_msg=False):
        before = [] if is_first_msg else [{"role": "system", "content": ""}]
        text = self._render(before + messages, add_generation_prompt=add_generation_prompt)
        return text.removeprefix(self._render(before)) if before else text


class Agent:
    """Gives one of Tunix's agents the prompts that ours builds."""

    def __init__(self, system_prompt, opening):
        self._opening = opening
        super().__init__(system_prompt)

    def _init_messages(self, system_prompt):
        self._messages = list(self._opening)

    def _observation_to_messages(self, observation, reward, done, info):
        if isinstance(observation, dict) and "tool_outputs" in observation:
            for text in observation["tool_outputs"].values():
                self._messages.append({"role": "tool", "content": text[:MAX_TOOL_CHARACTERS]})
        elif observation:
            super()._observation_to_messages(observation, reward, done, info)


class Plain(Agent, ModelAgent):
    pass


class Calling(Agent, ToolAgent):
    pass


class SyncLock(RolloutSyncLock):
    """Lets an episode start while a weight sync still waits for others.

    Tunix would block the event loop, on which those others run, and so deadlock.
    """

    def acquire_rollout(self):
        with self._mutex:
            self._can_rollout.wait_for(lambda: not self._weight_syncs)
            self._rollouts += 1


class Learner(GRPOLearner):
    """Records each step. Groups train one at a time, in the order in which they are processed."""

    def __init__(self, cluster, settings, metrics, **kwargs):
        super().__init__(cluster, **kwargs)
        self._rollout_sync_lock = SyncLock()
        self._settings, self._metrics = settings, metrics
        self._began, self._ended = {}, {}
        self._replies = defaultdict(list)
        self._waiting, self._trained = deque(), []
        self._step_began, self._busy, self._compiles = time.time(), 0.0, 0
        self._update, cluster.update_actor = cluster.update_actor, self._timed_update
        jax.monitoring.register_event_duration_secs_listener(self._count_compile)

    def _count_compile(self, event, seconds, **kwargs):
        self._compiles += event == "/jax/core/compile/backend_compile_duration"

    def _create_agent_env_pair(self, example, group_id, pair_index):
        task = {key: value.item() for key, value in example.items()}
        agent, env = super()._create_agent_env_pair(task, group_id, pair_index)
        self._began[group_id, pair_index] = time.time()
        env.close = lambda: self._ended.update({(group_id, pair_index): time.time()})
        return agent, env

    def _model_call(self, chat_lists, env=None, max_generation_steps=None):
        version = self.rl_cluster.global_steps
        try:
            output = super()._model_call(chat_lists, env, max_generation_steps)
        except Exception:
            # Tunix would log this, and wait for the episode for ever.
            traceback.print_exc()
            os._exit(1)
        self._replies[env.extra_kwargs["group_id"]].append((version, len(output.tokens[0]) + 1))
        return output

    def _process_results(self, trajectories, **kwargs):
        for item in trajectories:
            # Tunix wants this key in each task, for reward functions, of which there are none.
            item.traj["original_input"] = {"prompts": [""]}
        examples = super()._process_results(trajectories, **kwargs)
        self._waiting.append(trajectories)
        return examples

    def _timed_update(self, *arguments):
        began = time.time()
        self._update(*arguments)
        self._busy += time.time() - began
        self._trained.append(self._waiting.popleft())
        if len(self._trained) == self._settings.groups_per_step:
            self._end_step()

    def _end_step(self):
        now, version = time.time(), self.rl_cluster.global_steps
        items = [item for group in self._trained for item in group]
        keys = [(item.group_id, item.pair_index) for item in items]
        replies = [one for group in self._trained for one in self._replies.pop(group[0].group_id)]
        versions, tokens = zip(*replies, strict=True)
        rewards = [[item.traj["trajectory_reward"] for item in group] for group in self._trained]
        line = {
            "time": now,
            "episodes": len(items),
            "reward": fmean(itertools.chain(*rewards)),
            "groups_with_spread": sum(min(group) < max(group) for group in rewards),
            "trainer_busy": self._busy / (now - self._step_began),
            "staleness_mean": version - fmean(versions, tokens),
            "staleness_max": version - min(versions),
            "compiles": self._compiles,
            "seconds": [(*key, self._ended.pop(key) - self._began.pop(key)) for key in keys],
        }
        print(json.dumps(line), file=self._metrics, flush=True)
        self._step_began, self._busy, self._trained = now, 0.0, []
        if version == 0:
            # Tunix collects garbage after each group, which would walk all that is loaded by now.
            gc.freeze()


def load_model(folder, mesh):
    keys = json.loads(Path(folder, "config.json").read_text())
    config = llama.ModelConfig(
        num_layers=keys["num_hidden_layers"],
        vocab_size=keys["vocab_size"],
        embed_dim=keys["hidden_size"],
        hidden_dim=keys["intermediate_size"],
        num_heads=keys["num_attention_heads"],
        head_dim=keys["hidden_size"] // keys["num_attention_heads"],
        num_kv_heads=keys["num_key_value_heads"],
        rope_theta=keys.get("rope_theta", 10_000),
        norm_eps=keys.get("rms_norm_eps", 1e-6),
        weight_tying=keys.get("tie_word_embeddings", False),
    )
    # Tunix's Llama ignores the configured value, and so would be another model.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=config.rope_theta)
    with mesh:
        model = create_model_from_safe_tensors(folder, config, mesh, np.float32)
    return nnx.merge(*nnx.split(model))


def fix_shapes_and_seeds(rollout, tokenizer, settings):
    """Left alone, the sampler compiles for each budget, and gives a group identical episodes."""
    generate, seeds = rollout.generate, itertools.count()
    compiled, compiling = set(), threading.Lock()

    def generate_in_a_fixed_shape(prompt, config):
        tokens, longest = tokenizer.encode(prompt), settings.prompt_lengths[-1]
        length = next((n for n in settings.prompt_lengths if n >= len(tokens)), longest)
        if len(tokens) > longest:
            # Rare, and not worth a third shape. The sampler may add a start token.
            prompt = tokenizer.decode(tokens[-longest + 4 :])
        config = dataclasses.replace(
            config,
            seed=next(seeds),
            max_prompt_length=length,
            max_tokens_to_generate=settings.max_turn_tokens,
        )
        with compiling:
            if length not in compiled:
                compiled.add(length)
                return generate(prompt, config)
        return generate(prompt, config)

    rollout.generate = generate_in_a_fixed_shape


def batches(settings):
    tasks = itertools.cycle(settings.tasks)
    while True:
        batch = list(itertools.islice(tasks, settings.groups_per_step))
        yield {key: np.array([task[key] for task in batch]) for key in batch[0]}


def train(settings, metrics):
    jax.config.update("jax_num_cpu_devices", settings.devices)
    actor, rollout = (jax.sharding.Mesh([[jax.devices()[n]]], ("fsdp", "tp")) for n in (0, -1))
    tokenizer = AutoTokenizer.from_pretrained(settings.model, pad_token=settings.pad_token)
    cluster = RLCluster(
        actor=load_model(settings.model, actor),
        tokenizer=tokenizer,
        cluster_config=ClusterConfig(
            role_to_mesh={Role.ACTOR: actor, Role.REFERENCE: actor, Role.ROLLOUT: rollout},
            training_config=RLTrainingConfig(
                actor_optimizer=optax.adam(settings.learning_rate),
                eval_every_n_steps=sys.maxsize,
                mini_batch_size=settings.groups_per_step,
                train_micro_batch_size=1,
            ),
            rollout_config=RolloutConfig(
                max_tokens_to_generate=settings.response_length,
                max_prompt_length=settings.prompt_lengths[0],
                kv_cache_size=settings.prompt_lengths[-1] + settings.max_turn_tokens,
                temperature=1.0,
                return_logprobs=True,
            ),
        ),
    )
    fix_shapes_and_seeds(cluster.rollout, tokenizer, settings)
    in_flight = settings.groups_per_step * settings.group_size * (settings.max_staleness + 1)
    Learner(
        cluster,
        settings,
        metrics,
        algo_config=GRPOConfig(
            num_generations=settings.group_size,
            beta=0,
            max_response_length=settings.response_length,
            off_policy_steps=settings.max_staleness,
            max_concurrency=2 * in_flight,
        ),
        chat_parser=Template(tokenizer),
        agent_class=Calling if settings.calls_tools else Plain,
        agent_kwargs={"opening": settings.opening},
        env_class=load_object(settings.environment),
        env_kwargs=settings.args,
    ).train(batches(settings))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    with path.with_name("metrics.jsonl").open("w") as file:
        train(SimpleNamespace(**json.loads(path.read_text())), file)

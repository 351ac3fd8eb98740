# Qwen3-8B learns to use a calculator, on GKE: docs/gke.md. Replace PROJECT, REGION and the bucket.
model: Qwen/Qwen3-8B
run_dir: runs/qwen3-calculator
environments:
  - name: calculator
    class: tunix_common.environments:ToolEnvironment
    args: {tools: ["arithmetic.py:multiply", "arithmetic.py:add"], reward_fn: "arithmetic.py:reward"}
    agent: {class: "tunix_common.agents:ToolAgent", args: {system_prompt: "End with the number alone."}}
    tasks: {generator: "arithmetic.py:problems", args: {seed: 1, count: 100000}}
    eval_tasks: {generator: "arithmetic.py:problems", args: {seed: 2, count: 500}}
rollout:
  group_size: 8
  max_turns: 8
  max_turn_tokens: 1024
  max_episode_tokens: 8192
  template_args: {enable_thinking: false}
pipeline: {groups_per_step: 64, max_staleness: 4}
eval: {every: 50}
sampler: {engine: vllm, max_sequences: 256}
train: {loss: truncate, learning_rate: 1.0e-6, steps: 500, checkpoint_every: 20}
deploy:
  images: REGION-docker.pkg.dev/PROJECT/tunix
  tag: v1
  bucket: gs://my-bucket/tunix
  trainer: {tpu: v6e, topology: 4x4}
  sampler: {tpu: v6e, topology: 2x2, replicas: 4, spot: true}
  rollout: {replicas: 2}
  environment: {replicas: 2}

# Qwen3-30B-A3B, a mixture of experts, thinks and uses a calculator in episodes of up to 32,768 tokens.
# See docs/gke.md and docs/tpu.md. Replace PROJECT, REGION and the bucket.
model: Qwen/Qwen3-30B-A3B
run_dir: runs/qwen3-mixture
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
  max_turn_tokens: 8192
  max_episode_tokens: 32768
pipeline: {groups_per_step: 64, max_staleness: 4}
eval: {every: 50}
sampler: {engine: vllm, max_sequences: 128}
train:
  loss: truncate
  learning_rate: 1.0e-6
  steps: 500
  checkpoint_every: 20
  # A chip computes 32 of a layer's 128 experts, and has 8,192 tokens of the longest row.
  mesh: {expert: 4, context: 4}
deploy:
  images: REGION-docker.pkg.dev/PROJECT/tunix
  tag: v1
  bucket: gs://my-bucket/tunix
  trainer: {tpu: v6e, topology: 8x8}
  sampler: {tpu: v6e, topology: 2x2, replicas: 16, spot: true}
  # With router replay a token takes 400 bytes: about 2 GB a step, if episodes average 10,000 tokens.
  storage: 300Gi
  broker: {memory: 16Gi}
  rollout: {replicas: 4, memory: 16Gi}
  environment: {replicas: 2}

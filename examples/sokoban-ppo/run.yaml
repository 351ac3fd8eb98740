# PPO on Sokoban, with the settings that GRL (github.com/lmgame-org/GRL) uses on Tunix.
# It needs an accelerator, and has not been trained. It differs from GRL in these ways:
# - The levels and prompts are SokobanEnvironment's, and ten moves can solve every level.
# - Each reward counts at the reply that earned it. GRL adds them up at the last token.
# - Advantages are not standardized over the batch, so the KL and entropy terms weigh differently.
# - The KL term is added to the loss. GRL takes it off the rewards.
# - `value_clip` compares with the values of one update earlier.
model: Qwen/Qwen2.5-0.5B-Instruct
run_dir: runs/sokoban
environments:
  - name: sokoban
    class: env.py:ScoredSokoban
    args: {size: 6, boxes: 1, depth: 10, max_steps: 6, moves_per_turn: 5, max_moves: 10}
    agent:
      args:
        system_prompt: >-
          You play Sokoban, with ten moves in all. Think briefly between <think> and </think>.
          Then give your moves, as in <answer>right, up</answer>.
    tasks: {generator: "tunix_common.workloads:seeds", args: {count: 1600}}
    eval_tasks: {generator: "tunix_common.workloads:seeds", args: {count: 128, start: 1600}}
rollout: {group_size: 16, max_turns: 6, max_turn_tokens: 100, max_episode_tokens: 2048}
pipeline: {groups_per_step: 8, max_staleness: 0}
eval: {every: 10}
train:
  algorithm: ppo
  keep_widest: 0.25
  gamma: 1
  gae_lambda: 1
  clip: 0.2
  clip_high: 0.28
  dual_clip: 3
  value_clip: 0.5
  entropy_bonus: 0.001
  kl: 0.001
  learning_rate: 1.0e-6
  critic_learning_rate: 1.0e-5
  adam_betas: [0.9, 0.999]
  weight_decay: 0.01
  max_grad_norm: 1.0
  steps: 200

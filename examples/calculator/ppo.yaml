# The task of run.yaml, by PPO. Each question is played once, and a critic gives the baseline.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/ppo
environments:
  - name: calculator
    class: calculator.py:CalculatorEnv
    agent: {class: "calculator.py:CalculatorAgent"}
    tasks: train.jsonl
    eval_tasks: eval.jsonl
rollout: {group_size: 1, max_turns: 2, max_turn_tokens: 40, max_episode_tokens: 512}
pipeline: {groups_per_step: 32, max_staleness: 0}
train:
  algorithm: ppo
  learning_rate: 2.0e-5
  critic_learning_rate: 3.0e-4
  critic_lora: {rank: 8, alpha: 16}
  steps: 10

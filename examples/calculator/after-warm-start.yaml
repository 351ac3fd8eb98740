# RL with no worked example in the prompt, from the model that warm-start.yaml has trained.
model: ./runs/warm-start
run_dir: runs/after-warm-start
environments:
  - name: calculator
    class: calculator.py:CalculatorEnv
    agent: {class: "calculator.py:UnaidedAgent"}
    tasks: train.jsonl
    eval_tasks: eval.jsonl
rollout: {group_size: 8, max_turns: 2, max_turn_tokens: 40, max_episode_tokens: 256}
pipeline: {groups_per_step: 4, max_staleness: 0}
train: {algorithm: grpo, learning_rate: 2.0e-5, steps: 10}

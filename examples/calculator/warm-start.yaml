# Teaches the form of a tool call from a dozen demonstrations. Then run after-warm-start.yaml.
model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/warm-start
environments:
  - name: calculator
    class: calculator.py:CalculatorEnv
    agent: {class: "calculator.py:UnaidedAgent"}
    demonstrations: demonstrations.jsonl
    eval_tasks: eval.jsonl
rollout: {max_turns: 2, max_turn_tokens: 40, max_episode_tokens: 256}
pipeline: {groups_per_step: 4}
train: {algorithm: sft, learning_rate: 1.0e-4, epochs: 1, buckets: [256]}

model: HuggingFaceTB/SmolLM2-135M-Instruct  # Small enough to train on a laptop's CPU.
run_dir: runs/first

environments:
  - name: multiply
    class: tunix_common.environments:ToolEnvironment
    args:
      tools: [env.py:multiply]
      reward_fn: env.py:reward
    agent:
      class: tunix_common.agents:ToolAgent
      args:
        examples:  # So small a model never calls a tool unless it is shown how.
          - {role: user, content: "What is 52 times 37?"}
          - role: assistant
            content: '<tool_call>{"name": "multiply", "arguments": {"a": 52, "b": 37}}</tool_call>'
          - {role: tool, content: "1924"}
          - {role: assistant, content: "1924"}
    tasks: train.jsonl
    eval_tasks: eval.jsonl

rollout: {group_size: 8, max_turns: 2, max_turn_tokens: 40, max_episode_tokens: 512}
pipeline: {groups_per_step: 4, max_staleness: 0}
train: {loss: truncate, learning_rate: 2.0e-5, steps: 5}  # This loss suits any staleness.

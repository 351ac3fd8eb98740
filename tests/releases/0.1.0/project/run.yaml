# A run folder names its model. This name stays right when the folder moves, which a path would not.
# The model is in the archive's own Hugging Face cache, and on no hub.
model: tests/tiny
run_dir: run
environments:
  - {name: echo, class: "env.py:Echo", tasks: train.jsonl, eval_tasks: eval.jsonl}
  - {name: forgetful, class: "env.py:Echo", agent: {class: "env.py:Forgetful"}, tasks: train.jsonl}
rollout: {group_size: 4, max_turn_tokens: 3, max_episode_tokens: 64}
pipeline: {groups_per_step: 2, max_staleness: 2, depth: 2}
eval: {every: 3}
train: {learning_rate: 1.0e-2, steps: 7, checkpoint_every: 2, keep_checkpoints: null, buckets: [64]}

"""What a rollout worker does for a group whose episodes have all ended: it asks judge and teacher."""

"""One job for each command. A job opens and checks its inputs, then calls on the stages."""

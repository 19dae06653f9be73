"""What each command does: opens its inputs, checks them, and calls on the stages."""

"""What the operator chose: settings, the policy file and the limits that follow from them."""

"""What the localiser and the detector share: features, their store, and pictures."""

"""The searches, written once per back end behind one signature. Nothing here is public."""

"""What the flow, the agents and the ranks say to each other, and how long they wait."""

"""What happened in a run, for people: the record, the HTML report and the artifacts' text."""

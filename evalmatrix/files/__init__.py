"""Files to core objects: experiments, spreadsheets, and other tools' scenarios and transcripts."""

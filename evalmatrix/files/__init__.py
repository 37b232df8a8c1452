"""Reading files: experiments, spreadsheets, and other tools' scenarios and transcripts."""

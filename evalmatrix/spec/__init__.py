"""What the user asks for: experiments, scenarios, personas and criteria. No files and no network."""

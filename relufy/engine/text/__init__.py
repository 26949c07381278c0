"""The text layer of the engine: prompts, chats, detokenization and reply parsing."""

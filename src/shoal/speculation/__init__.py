"""Where drafts come from, and how many are worth verifying. Nothing here can change a reply."""

"""What ranks leave behind, what they run short of, and who else can reach their memory."""

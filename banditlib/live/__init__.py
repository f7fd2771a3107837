"""Learning from live traffic: messages become events, and the replay's engine learns them."""

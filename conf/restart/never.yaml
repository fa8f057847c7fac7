# One attempt, whatever ends it: for a program that must not be started twice.
enabled: false

# The best model for the time: everything left unset is chosen from the corpus and the machine.
auto: true
train:
  minutes: 5

name: markov

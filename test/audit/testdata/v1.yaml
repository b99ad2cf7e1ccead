order: [a, b, c]

"""How a network is called, copied and placed: inputs, precision, ranks and generators."""

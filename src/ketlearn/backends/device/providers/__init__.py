"""One adapter for each provider. Only an adapter calls a provider's backend or client."""

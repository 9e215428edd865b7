"""Everything that depends on how Faust behaves. No other folder imports Faust."""

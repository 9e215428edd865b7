"""A real Apache Kafka, run from its makers' jars without an installation."""

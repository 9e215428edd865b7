"""The models of what is stored: Kafka records and the metadata of files and batches."""

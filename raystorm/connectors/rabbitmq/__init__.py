"""A RabbitMQ queue as a spout. Needs the `rabbitmq` extra."""

from raystorm.connectors.rabbitmq.spout import RabbitSpout

__all__ = ["RabbitSpout"]

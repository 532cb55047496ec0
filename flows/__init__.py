"""The Prefect side: the flow, its task runs and artifacts, and deployments."""

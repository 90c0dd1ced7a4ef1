"""Real servers on the loopback interface, their ordinary load, and harmless stand-ins for an intrusion."""

from servers.java import Java
from servers.nginx import Nginx
from servers.php import Php
from servers.postgres import Postgres
from servers.redis import Redis

SERVERS = {server.name: server for server in (Nginx, Redis, Php, Postgres, Java)}

"""What the two web servers share."""

import logging
from unittest.mock import Mock

from finetune.utils.web import configure_uvicorn


def test_configuring_a_server_closes_no_other_log_handler():
    handler = logging.Handler()
    handler.close = Mock()
    configure_uvicorn(None)
    handler.close.assert_not_called()

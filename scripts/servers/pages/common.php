<?php
// The pages trust their input on purpose. Only the trial can reach them, through a private socket.
define('HOME', dirname(__DIR__));

function fail_as_missing(): never {
    http_response_code(404);
    exit;
}

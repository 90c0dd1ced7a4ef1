<?php
require __DIR__ . '/common.php';
session_start();
@unlink(HOME . "/www/{$_GET['file']}") || fail_as_missing();

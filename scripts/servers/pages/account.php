<?php
require __DIR__ . '/common.php';
session_start();
if ($_GET['do'] == 'in') {
    session_regenerate_id(true);
    $_SESSION['user'] = random_int(1, 1000);
    error_log("user {$_SESSION['user']} logged in at " . date('c'));
} elseif ($_GET['do'] == 'out') {
    session_destroy();
}
echo json_encode($_SESSION);
